"""The recipes. Run one with ``python -m lwrnnlm_plugin.experiments.recipes NAME``.

Only ``runner`` and ``tools`` import more than the standard library. So a ``run.sh``
can check its options and choose an environment before anything is installed.
"""
