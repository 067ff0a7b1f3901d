"""Choosing between the compiled CPU kernels and torch."""

from lwrnnlm_plugin.core.errors import explain_missing_extra
from lwrnnlm_plugin.neural.classes import Layout
from lwrnnlm_plugin.neural.encoder import Arrays, CpuEncoder
from lwrnnlm_plugin.neural.network import ARCHITECTURE_ENCODERS, Network
from lwrnnlm_plugin.neural.settings import NetworkSettings


def needs_torch(device: str, settings: NetworkSettings) -> bool:
    """Tells whether a network runs in torch, and not in compiled CPU kernels."""
    return device != "cpu" or not isinstance(
        ARCHITECTURE_ENCODERS[settings.architecture], CpuEncoder
    )


def open_network(
    device: str,
    settings: NetworkSettings,
    layout: Layout,
    weights: Arrays,
    moments: Arrays,
) -> Network:
    """Puts weights on a device. On a CPU, only a Transformer needs torch."""
    if not needs_torch(device, settings):
        from lwrnnlm_plugin.neural.cpu_network import CpuNetwork

        return CpuNetwork(settings, layout, weights, moments)
    with explain_missing_extra("A Transformer or a network on a GPU"):
        from lwrnnlm_plugin.neural.torch_network import TorchNetwork

    return TorchNetwork(device, settings, layout, weights, moments)
