"""Train several seeds from the zoo's settings. A rerun trains only those that are missing.

Other options, such as -n, -params and --env-kwargs, go to the zoo's train.
"""

import argparse
import hashlib
import io
import json
import shutil
import sys
import zipfile
from pathlib import Path

from sb3_neuroflow import zoo
from sb3_neuroflow.cli.options import natural, positive


def _record_settings(output: Path, settings: dict[str, object]) -> None:
    record = output / "settings.json"
    if record.is_file() and any(output.glob("seed_*/")) and json.loads(record.read_bytes()) != settings:
        raise ValueError(
            f"{output} holds members trained with other settings, which {record} lists. Use another --output."
        )
    output.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps(settings, indent=1))


def _unpack(run: bytes, folder: Path) -> None:
    """The folder appears only once it is whole."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    with zipfile.ZipFile(io.BytesIO(run)) as archive:
        archive.extractall(partial)
    partial.rename(folder)


def run(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("--env", required=True, help="an env id that the zoo knows")
    parser.add_argument("--members", type=positive, default=5, help="how many seeds")
    parser.add_argument("--seed", type=natural, default=0, help="the first seed")
    parser.add_argument(
        "-o", "--output", type=Path, help="gets a zoo run folder for each seed (default: ensembles/ENV)"
    )
    parser.add_argument(
        "-j", "--workers", type=positive, help="members at a time (default: one for each CPU, here or in the cluster)"
    )
    parser.add_argument("-conf", "--conf-file", type=Path, default=zoo.HYPERPARAMS, help="in the zoo's format")
    parser.add_argument("--ray", metavar="ADDRESS", help="train on this Ray cluster; 'auto' finds a running one")
    args, zoo_arguments = parser.parse_known_args(argv)

    from tqdm import tqdm

    from sb3_neuroflow.zoo.seeds import Job, train_seeds

    job = Job(args.env, args.conf_file.suffix, args.conf_file.read_bytes(), zoo_arguments)
    output = args.output or Path("ensembles", args.env.replace("/", "-"))
    _record_settings(
        output, dict(env=job.env, zoo_arguments=zoo_arguments, config_sha256=hashlib.sha256(job.config).hexdigest())
    )
    missing = [seed for seed in range(args.seed, args.seed + args.members) if not (output / f"seed_{seed}").is_dir()]
    results = train_seeds(job, missing, args.workers, args.ray)
    failed = []
    for result in tqdm(results, "members", args.members, initial=args.members - len(missing), unit="member"):
        log = output / f"seed_{result.seed}.log"
        log.write_text(result.log, encoding="utf-8")
        if result.run is None:
            failed.append(result.seed)
            tqdm.write(
                f"Seed {result.seed} failed; {log} ends with:\n" + "\n".join(result.log.splitlines()[-3:]), sys.stderr
            )
        else:
            _unpack(result.run, output / f"seed_{result.seed}")
    if failed:
        raise ValueError(f"the seeds {sorted(failed)} failed. The others are kept; run this again to retry.")
    print(f"{args.members} members are in {output}")
