"""What every command shares: notes on stderr, and errors as one line."""

import logging
from collections import Counter
from typing import Any

import click

from quantizer.core import QuantizeError, log, readable

INTERRUPTED = 130


def echo(text: str, err: bool = False) -> None:
    click.echo(readable(text), err=err)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        echo(prefix + record.getMessage(), err=True)


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """By itself, click keeps the last of a repeated flag, and takes the next flag for a missing value."""
        values, _, order = self.make_parser(ctx).parse_args(list(args))
        flags = {name for parameter in self.get_params(ctx) for name in parameter.opts if name.startswith("--")}
        for option, count in Counter(order).items():
            if isinstance(option, click.Option) and not option.is_flag:
                value = values[option.name or ""]
                if taken := flags.intersection(value if option.multiple else [value]):
                    raise click.UsageError(f"{option.opts[0]} needs a value before {taken.pop()}.")
                if count > 1 and not option.multiple:
                    echo(f"Warning: {option.opts[0]} is given {count} times; only the last, {value}, is used", err=True)
        return super().parse_args(ctx, args)


class Commands(_Command, click.Group):
    command_class = _Command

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
            raise click.ClickException(" ".join(readable(str(error)).splitlines())) from error
        except KeyboardInterrupt:
            click.echo("\nInterrupted. The same command continues from here.", err=True)
            ctx.exit(INTERRUPTED)
        finally:
            log.removeHandler(handler)
            log.setLevel(level)


class _ShortUsageError(click.ClickException):
    exit_code = 2

    def __init__(self, error: click.UsageError) -> None:
        short = isinstance(error, click.NoSuchOption) and not error.option_name.startswith("--")
        hint = " Put ./ before a folder whose name starts with a dash." if short else ""
        super().__init__(f"{readable(error.format_message())}{hint} See `quantize --help`.")
