"""Model each method's memory and step time on GPUs, and say what would make a job fit."""

import argparse
from typing import Any

from course_lib.cli.arguments import LINK_FORMS, link, positive
from course_lib.collectives.cost import ModelledTime
from course_lib.experiments.planning import GPUS, MODELS, Machines, advise, plan
from course_lib.experiments.planning.planner import plannable

_MODELS = {label.replace(" ", ""): model for label, model in MODELS.items()}
_GPUS = {label.partition(",")[0].replace(" ", ""): label for label in GPUS}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option, default = parser.add_argument, "default: %(default)s"
    option("model", choices=list(_MODELS), help="the number of parameters")
    option("--ranks", type=positive, default=64, help=f"GPUs, eight to a node; {default}")
    option("--tokens", type=positive, default=4096, help=f"a rank's, in a step; {default}")
    option("--gpu", choices=list(_GPUS), default="A100", help=default)
    option(
        "--link", type=link, default="InfiniBand", help=f"between nodes: {LINK_FORMS}; {default}"
    )
    option("--precision", choices=["float32", "mixed"], default="float32", help=default)
    option("--recompute", action="store_true", help="recompute activations in backward")


def run(args: argparse.Namespace) -> int:
    # A demo's ranks have no use for these.
    from course_lib.views.toolkit.picture import align, format_bytes

    gpu, methods = GPUS[_GPUS[args.gpu]], plannable(args.precision)
    job = _MODELS[args.model], args.tokens, args.ranks, Machines(gpu, gpu.link, args.link)
    options: dict[str, Any] = {"precision": args.precision, "recompute": args.recompute}
    plans = {method.label: plan(name, *job, **options) for name, method in methods.items()}
    rows = [
        [
            label,
            *map(format_bytes, [*own.memory.values(), sum(own.memory.values()), own.sent]),
            str(ModelledTime(0, own.seconds)) if own.fits else "does not fit",
        ]
        for label, own in plans.items()
    ]
    header = ["method", *plans["data parallel"].memory, "in all", "sent/step", "time/step"]
    print(
        f"{job[0].parameters / 1e9:.3g} billion parameters on {args.ranks:,} × {_GPUS[args.gpu]}, "
        f"{args.tokens:,} tokens a rank, {args.precision} precision, activations "
        f"{'recomputed' if args.recompute else 'kept'}\n\n{align([header, *rows])}\n\n"
        "Bytes are per rank. All of this is modelled, and none of it was measured on a GPU."
    )
    if advice := advise(methods, *job, **options):
        print(advice)
    return 0
