"""The progress bar in a notebook: one output of the cell, which the kernel replaces in place. It needs no widgets."""

import html
import sys
import time
from collections.abc import Sequence

_REFRESH_SECONDS = 0.5


def is_in_notebook() -> bool:
    """Return whether this is a Jupyter kernel, as in JupyterLab, Colab and VS Code. It imports nothing."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class NotebookBar:
    """Appears at its first `show`, in the cell that is running then."""

    def __init__(self) -> None:
        self._display_id: str | None = None
        self._shown_at = 0.0

    def show(self, title: str, fraction: float | None, fields: Sequence[str]) -> None:
        """The arguments are those of `Terminal.progress`."""
        if self._display_id and time.monotonic() - self._shown_at < _REFRESH_SECONDS:
            return
        self._shown_at = time.monotonic()
        bar = ""
        if fraction is not None:
            bar = f'  <progress value="{fraction:.4f}" max="1" style="width:20em"></progress>  {fraction:.0%}'
        details = "  ".join(fields)
        markup = f'<pre style="white-space:pre-wrap"><b>{html.escape(title)}</b>{bar}\n{html.escape(details)}</pre>'
        self._publish(markup, f"{title}  {details}")

    def close(self) -> None:
        """Empty the output, since a notebook cannot remove one."""
        if self._display_id:
            self._publish("", "")
            self._display_id = None

    def _publish(self, markup: str, text: str) -> None:
        from IPython.display import display

        content = {"text/html": markup, "text/plain": text}
        if self._display_id:
            display(content, raw=True, display_id=self._display_id, update=True)
        else:
            self._display_id = display(content, raw=True, display_id=True).display_id
