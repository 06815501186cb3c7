"""The command `doctor`."""

from argparse import Namespace
from dataclasses import asdict
from typing import Any

from kimi_k3.app.flags import add_command, add_load_options, flag, load_options, print_json, print_rows
from kimi_k3.app.weights import print_survey
from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench.ways import describe_ways
from kimi_k3.experiments.doctor.installation import Installation, inspect_installation
from kimi_k3.experiments.doctor.known_answer import NEXT_ID, PROMPT, PROMPT_IDS, KnownAnswer, check_known_answer
from kimi_k3.experiments.doctor.selfcheck import MEASURES, Check, check_paths
from kimi_k3.kernels.quantize import ROUNDINGS
from kimi_k3.offload import load
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.installer.survey import survey
from kimi_k3.offload.machine.hardware import describe
from kimi_k3.offload.machine.progress import Terminal


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "doctor", doctor)
    flag(parser, "model", "check this model's files and show its memory plan, in place of the numeric paths")
    flag(parser, "deep", "with --model, read every byte and compare it with its hash", action="store_true")
    known = "with --model, run the real K3 on a prompt whose next token is published"
    flag(parser, "known_answer", known, action="store_true")
    add_load_options(parser, backbone="int8")


def doctor(args: Namespace) -> int:
    """Describe this machine, and check every numeric path on it; or check a model's files."""
    if args.model is not None:
        return _check_model(args)
    if args.deep or args.known_answer:
        raise K3Error(f"--{'deep' if args.deep else 'known_answer'} checks a model's files. Add --model.")
    found, checks = inspect_installation(args.device, args.device_memory), []
    if not args.json:
        _print_installation(found)
    for check in check_paths(args.device, found.kernels):
        checks.append(check)
        if not args.json:
            _print_check(check)
    failed = sum(not check.passed for check in checks)
    if args.json:
        print_json(asdict(found) | {"checks": checks, "passed": not failed})
    elif failed:
        print(f"\n{failed} of {len(checks)} paths failed. Do not trust their results on this machine.")
    else:
        print(f"\nAll {len(checks)} paths agree with the stored outputs.")
    return int(failed > 0)


def _check_model(args: Namespace) -> int:
    found, plan, copy_bytes, problem = survey(args.model, args.deep), None, None, None
    backbone = args.backbone
    if not found.missing:
        try:
            with load(args.model, progress=False, **load_options(args)) as model:
                (_, plan), copy = model.runtime.outlook(), model.runtime.rounded_copy
                copy_bytes = copy.missing_bytes() if copy else 0
                if bad := list(map(str, copy.damaged(Terminal(quiet=False)))) if copy else []:
                    found.damaged += bad
                    cure = f"The {backbone} copy's damaged files are rebuilt when they are next read."
                    found.cure = found.cure or cure
        except K3Error as error:
            problem = str(error)
    missing = {f"{name}_missing_bytes": copy_bytes and copy_bytes * (name == backbone) for name in ROUNDINGS}
    passed, answer = not (found.missing or found.damaged or problem), None
    if passed and args.known_answer:  # on the released bytes: one pass, and no rounded copy to build
        args.backbone = "original"
        answer = check_known_answer(load(args.model, **load_options(args)))
        passed = answer.passed
    if args.json:
        outlook = {"plan": plan and str(plan), **missing, "problem": problem, "passed": passed}
        print_json(asdict(found) | outlook | {"known_answer": answer})
        return int(not passed)
    print_survey(found)
    rows = {
        "Problem": problem,
        "Bytes": args.deep and not found.damaged and "all match their hashes",
        f"{backbone} copy": copy_bytes and f"{format_size(copy_bytes)} will be built on first use",
    }
    print_rows(rows)
    if plan:
        print(plan)
    if answer:
        _print_answer(answer)
    return int(not passed)


def _print_answer(answer: KnownAnswer) -> None:
    best = zip(answer.best_ids, answer.best_texts, answer.probabilities, strict=True)
    rows = {
        "Prompt": f"{PROMPT!r} is {answer.prompt_ids}; expected {PROMPT_IDS}",
        "Next token": ", ".join(f"{token} {text!r} {share:.3f}" for token, text, share in best)
        + f"; expected {NEXT_ID}",
        "Known answer": "matches" if answer.passed else "DOES NOT MATCH. Check the files with --deep.",
    }
    print_rows(rows)


def _print_installation(found: Installation) -> None:
    free, total = format_size(found.available_bytes), format_size(found.hardware["memory_bytes"])
    reads = "uncached" if found.uncached_reads else "only cached"
    rows = {
        "Machine": describe(found.hardware),
        "Back end": found.backend,
        "Kernels": ", ".join(found.kernels),
        "Memory": f"{free} free of {total}; --memory is {format_size(found.budget_bytes)}",
        "GPU": found.device_budget_bytes and f"--device_memory is {format_size(found.device_budget_bytes)}",
        "Disk": f"{format_size(found.free_disk_bytes)} free in {found.home}; {reads} reads",
        "Ways": found.ways and f"floors of a K3 token from host memory, the fastest first. {describe_ways(found.ways)}",
    }
    print_rows(rows)
    limits = "; ".join(f"{name}: {measure.__name__} within {limit:g}" for name, (measure, limit) in MEASURES.items())
    print(f"\nErrors in k3-nano's logits ({limits})", flush=True)


def _print_check(check: Check) -> None:
    outcome = check.problem or f"prompt {check.prompt_error:.1e}, decoding {check.decoding_error:.1e}"
    verdict = "ok" if check.passed else "FAILED"
    print(f"  {verdict:<8}{check.kernels:<12}{check.numerics:<8}{check.backbone:<10}{outcome}", flush=True)
