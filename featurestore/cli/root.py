"""The root command: logging to stderr, and errors without tracebacks."""

import io
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from featurestore.errors import FstoreError, FstoreWarning, on_command_line
from featurestore.version import __version__

INTERRUPTED = 130


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        with tqdm.external_write_mode():
            click.echo(prefix + record.getMessage(), err=True)


@contextmanager
def _messages_on_stderr() -> Iterator[None]:
    """Print progress notes and warnings as plain lines, with no file names or line numbers."""
    log = logging.getLogger("featurestore")
    log.setLevel(logging.INFO)
    handler = _StderrHandler()
    log.addHandler(handler)
    try:
        with warnings.catch_warnings(action="always", category=FstoreWarning):
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            yield
    finally:
        log.removeHandler(handler)


class _Root(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a label may be outside the terminal's encoding
        return super().main(*args, **kwargs)

    @on_command_line()
    @_messages_on_stderr()
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when `head` closes the pipe
        except (FstoreError, OSError) as error:
            raise click.ClickException(str(error)) from error
        except KeyboardInterrupt as stop:
            click.echo("\n" + " ".join(["Stopped.", *getattr(stop, "__notes__", [])]), err=True)
            ctx.exit(INTERRUPTED)


@click.group(cls=_Root, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def fstore() -> None:
    """Embed text and images once, keep the vectors in a versioned store, and probe them in seconds.

    \b
      fstore dataset add claims claims.csv
      fstore materialize --model smolvlm
      fstore knn
    """
