from collections.abc import Callable

from fewbox.settings.layers import Layer

PRESETS: dict[str, Callable[[], Layer]] = {}
