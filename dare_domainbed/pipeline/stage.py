"""The second stage of a launched run: features and heads. Run as a module, with its order."""

import sys
from pathlib import Path

import msgspec

from dare_domainbed.errors import UserError, plain_warnings
from dare_domainbed.pipeline.backbones import Backbone
from dare_domainbed.pipeline.head_jobs import fit_backbone
from dare_domainbed.pipeline.jobs import Order
from dare_domainbed.report.records import read_run


def carry_out(order: Order) -> None:
    sweep, data_dir = Path(order.sweep), Path(order.data_dir) if order.data_dir else None
    if isinstance(order.source, str):
        run = read_run(sweep / order.source)
        if not run.last:
            raise UserError(f"{run.folder} has no valid record. Move it away, and launch again.")
        backbone, settings = Backbone.of_run(run, data_dir), [run.args]
    else:
        settings = order.source.settings()
        backbone = Backbone.pretrained(settings[0], data_dir)
    fit_backbone(backbone, settings, order.search, sweep)


if __name__ == "__main__":
    try:
        with plain_warnings():
            carry_out(msgspec.json.decode(sys.argv[1], type=Order))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
