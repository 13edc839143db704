"""The root command: logging to stderr, and errors without tracebacks."""

import logging
from typing import Any

import click

from featurestore.errors import FstoreError

INTERRUPTED = 130


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        with tqdm.external_write_mode():
            click.echo(prefix + record.getMessage(), err=True)


class _Root(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        log, handler = logging.getLogger("featurestore"), _StderrHandler()
        log.setLevel(logging.INFO)
        log.addHandler(handler)
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when `head` closes the pipe
        except (FstoreError, OSError) as error:
            raise click.ClickException(str(error)) from error
        except KeyboardInterrupt as stop:
            click.echo("\n" + " ".join(["Stopped.", *getattr(stop, "__notes__", [])]), err=True)
            ctx.exit(INTERRUPTED)
        finally:
            log.removeHandler(handler)


@click.group(cls=_Root, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="fstore")
def fstore() -> None:
    """Embed text and images once, keep the vectors in a versioned store, and probe them in seconds.

    \b
      fstore dataset add claims claims.csv
      fstore materialize --model smolvlm
      fstore knn
    """
