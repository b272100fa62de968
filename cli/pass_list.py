"""What `graphpass dump` prints without a model: the passes and their options."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from graphpass.driver import resolve
from graphpass.driver.settings import settings_from
from graphpass.pipeline.options import options_of
from graphpass.pipeline.spec import Catalog

from . import terminal
from .terminal import plain


def list_passes(arguments: Mapping[str, Any], only_pipeline: bool) -> None:
    settings = settings_from(arguments)
    catalog, target = Catalog(settings.plugins), resolve.target_of(settings)
    names = [entry.name for entry in resolve.pipeline_of(settings, target, catalog)]
    sections = {f"Pipeline for the target {target.name}, in order:": names}
    if not only_pipeline:
        sections["\nOther passes:"] = [name for name in catalog.kinds if name not in names]
    screen = terminal.console()
    for title, members in sections.items():
        screen.print(plain(title, "bold"))
        for name, description in _pass_rows(catalog, members):
            screen.print(plain(f"  {name:15}", "cyan"), plain(description))


def _pass_rows(catalog: Catalog, names: list[str]) -> Iterator[tuple[str, str]]:
    for name in names:
        yield name, catalog.description(name)
        for option in options_of(catalog.kinds[name]).values():
            default = f"<{option.type.__name__}>" if option.default is None else option.default
            yield "", f"  {option.name}={default}  {option.help}".rstrip()
