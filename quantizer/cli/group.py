"""What every command shares: notes on stderr, and errors as one line."""

import logging
from typing import Any

import click

from quantizer.core import QuantizeError, log

INTERRUPTED = 130


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + record.getMessage(), err=True)


class Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            raise _ShortUsageError(error) from error

    def invoke(self, ctx: click.Context) -> Any:
        handler, level = _Notes(), log.level
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            raise _ShortUsageError(error) from error
        except QuantizeError as error:
            raise click.ClickException(" ".join(str(error).splitlines())) from error
        except KeyboardInterrupt:
            click.echo("\nInterrupted. The same command continues from here.", err=True)
            ctx.exit(INTERRUPTED)
        finally:
            log.removeHandler(handler)
            log.setLevel(level)


class _ShortUsageError(click.ClickException):
    exit_code = 2

    def __init__(self, error: click.UsageError) -> None:
        super().__init__(f"{error.format_message()} See `quantize --help`.")
