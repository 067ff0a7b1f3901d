"""The options of commands that train or run networks."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import click

from lwrnnlm_plugin.cli import options
from lwrnnlm_plugin.neural.settings import (
    ARCHITECTURES,
    DEVICE_VARIABLE,
    OUTPUTS,
    SHAPE_FIELDS,
    NetworkSettings,
    choose_device,
)

if TYPE_CHECKING:
    from lwrnnlm_plugin.lm.protocol import LanguageModel

_DEVICE_HELP = (
    f"For networks: cpu, cuda or cuda:N.  [default: ${DEVICE_VARIABLE}, or cpu]"
)
_setting = partial(options.create_setting_option, NetworkSettings)


def _use_device(_: click.Context, __: click.Parameter, device: str | None) -> None:
    if device:
        os.environ[DEVICE_VARIABLE] = choose_device(device)


# For commands that only run models. It reaches networks inside mixtures and workers.
device_option = click.option(
    "--device", callback=_use_device, expose_value=False, help=_DEVICE_HELP
)
architecture_option = _setting(
    "architecture",
    "elman is the paper's. transformer needs torch.",
    click.Choice(ARCHITECTURES),
)
# One for each other field of NetworkSettings.
network_options = options.combine_options(
    _setting(
        "order",
        "Of a feedforward or factorised network.  [default: 5 and 2]",
        int,
    ),
    _setting("hidden_size", "Units in a layer. Multiples of 64 run best."),
    _setting("layers", "Hidden layers."),
    _setting(
        "output",
        "A class and then a word in it, or one softmax. auto takes classes "
        "from 1,000 words up.",
        click.Choice(OUTPUTS),
    ),
    _setting("classes", "Word classes.  [default: 2/3 of the words' square root]", int),
    _setting("tied", "Share each word's input and output vector."),
    _setting("dropout", "Fraction of units zeroed in training."),
    _setting("weight_decay", "Shrinkage of weights in an epoch at the peak rate."),
    _setting("averaging", "Also try the mean of each epoch's later weights."),
    _setting("epochs", "The maximum number of passes over the text."),
    _setting("tuning_epochs", "The maximum after a warm start, in place of --epochs."),
    _setting("patience", "Stop after this many epochs with no gain."),
    _setting("learning_rate", "The peak rate. It falls to 0 by the last epoch."),
    _setting("batch_tokens", "Tokens in each update."),
    _setting("mixed_precision", "Train in bfloat16 where that is faster."),
    _setting("device", _DEVICE_HELP),
)


def adapt_to_init(settings: NetworkSettings, init: LanguageModel) -> NetworkSettings:
    """Returns the settings for a warm start, by the options that the user gave.

    The library cannot tell an option given at its default value from an absent one.
    """
    from lwrnnlm_plugin.neural.training import check_shape, get_initial_networks

    given = [name for name in SHAPE_FIELDS if options.get_explicit_options([name])]
    for network in get_initial_networks(init, init.vocab):
        check_shape(settings, network, given)
    if options.get_explicit_options(["tuning_epochs"]):
        return replace(settings, epochs=max(settings.epochs, settings.tuning_epochs))
    if options.get_explicit_options(["epochs"]):
        return replace(settings, tuning_epochs=settings.epochs)
    return settings
