"""The `info` command."""

import hearabouts
from hearabouts.cli.display import print_json, print_lines
from hearabouts.cli.options import Json, ModelOrExportPath
from hearabouts.inference.description import describe_card, describe_deployment, describe_settings
from hearabouts.inference.model import is_starter_name


def info(model: ModelOrExportPath, /, *, json: Json = False) -> None:
    """Describe a model or an export."""
    loaded_model = hearabouts.load(model)
    if json:
        print_json(loaded_model.info())
        return
    fields = describe_card(loaded_model.card) | describe_deployment(loaded_model.info())
    if is_starter_name(model):
        fields["data"] = "only 84 recordings; their authors are in docs/credits.md, installed as starter-credits.md"
    print_lines(*(f"{name:12}{value}" for name, value in fields.items()), "")
    print_lines(*(f"{f'[{name}]':16}{words}" for name, words in describe_settings(loaded_model.card.settings).items()))
