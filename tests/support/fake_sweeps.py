"""Job folders with made-up accuracies, for testing what reads them."""

import json
import uuid

AWKWARD = ["IB_ERM", "=cmd()", r"<b>&\input{x}$#%~^", "[a]|*é*--中"]


def record(
    algorithm, test_envs, step, accuracy, *, trial=0, draw=0, dataset="PACS", n_envs=4, **args
):
    """`accuracy` is one number for every split, or a function of (env, split)."""
    value = accuracy if callable(accuracy) else lambda env, split: accuracy
    return {
        "args": {
            "algorithm": algorithm,
            "dataset": dataset,
            "test_envs": list(test_envs),
            "trial_seed": trial,
            "hparams_seed": draw,
            **args,
        },
        "hparams": {"lr": 0.001 * (draw + 1)},
        "step": step,
        "loss": 0.5,
        **{f"env{e}_{s}_acc": value(e, s) for e in range(n_envs) for s in ("in", "out")},
    }


def lines(records):
    return "".join(json.dumps(one, sort_keys=True) + "\n" for one in records)


def write_job(sweep, records, done=True, name=None):
    folder = sweep / (name or uuid.uuid4().hex)
    folder.mkdir(parents=True)
    (folder / "results.jsonl").write_text(lines(records))
    if done:
        (folder / "done").write_text("done")
    return folder


def write_row(sweep, algorithm, accuracy, n_envs=4, **settings):
    """Write one job for each held-out domain, whose last step reaches `accuracy`."""
    return [
        write_job(
            sweep,
            [
                record(algorithm, [env], step, value, n_envs=n_envs, **settings)
                for step, value in ((0, 0.1), (100, accuracy))
            ],
        )
        for env in range(n_envs)
    ]
