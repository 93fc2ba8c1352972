"""Progress and logs go to standard error, so that standard output holds only results."""

import logging
import os

from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(self.format(record), style="yellow" if record.levelno > logging.INFO else None)


def show_logs() -> None:
    """Print fewbox's log, unless the program has set up logging itself. Of many ranks, the first speaks."""
    logger = logging.getLogger("fewbox")
    if not logger.hasHandlers():
        logger.addHandler(ConsoleHandler())
        logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
        logger.propagate = False
