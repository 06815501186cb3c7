"""The commands `download` and `warm`."""

from argparse import Namespace
from typing import Any

from kimi_k3.app.flags import add_command, add_place, flag, print_json, print_rows, size_flag
from kimi_k3.experiments.routes import warming
from kimi_k3.offload.checkpoint.first_layers import the_first
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.hub.repository import K3
from kimi_k3.offload.installer import download as hub
from kimi_k3.offload.installer.survey import Survey

SHOWN_FILES = 8


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "download", download)
    parser.add_argument("model", metavar="MODEL", help=f"a hub id such as {K3}, or an install's folder")
    folders = "where to install (default: the cache folder); give several to spread the shards over drives"
    flag(parser, "dir", folders, action="extend", nargs="+", default=[], metavar="FOLDER")
    flag(parser, "stream", "leave each expert until it is first routed to", action="store_true")
    flag(parser, "layers", "fetch only the embedding and the first N layers", type=int, metavar="N")
    flag(parser, "disk_cache", "with --stream, the most that experts may take of the disk, or none", metavar="SIZE")
    flag(parser, "revision", "a commit, branch or tag (default: the pinned commit of K3 or K3.1, or main)")
    flag(parser, "connections", f"kept for this install (at first {hub.CONNECTIONS})", type=int, metavar="N")
    outage = "how long a network outage is waited out; kept for the install (at first 12 hours; 10 minutes in a run)"
    flag(parser, "retry_seconds", outage, type=float, metavar="SECONDS")
    add_place(parser.add_argument_group("only one host's share of the experts"))

    parser = add_command(commands, "warm", warm)
    flag(parser, "model", "a streaming install: its hub id or folder", default=K3)
    flag(parser, "trace", "routing traces", action="extend", nargs="+", required=True, metavar="FILE")
    size_flag(parser, "fetch", "carry out the plan, up to this size")


def download(args: Namespace) -> None:
    """Install a model from the Hugging Face hub, or finish or repair an install."""
    names = "dir", "stream", "disk_cache", "revision", "connections", "retry_seconds", "num_processes", "process_id"
    found = hub.download(args.model, layers=args.layers, **{name: getattr(args, name) for name in names})
    (print_json if args.json else print_survey)(found)


def warm(args: Namespace) -> None:
    """Rank the experts that a streaming install lacks by routing traces, and fetch the best."""
    result = warming.warm(args.model, args.trace, fetch=args.fetch)
    if args.json:
        print_json(result)
        return
    print(f"The traces have {result.choices:,} choices of an expert. Hit rates on the disk:")
    print(f"{'Fetch':>10}{'Experts':>10}{'In the traces':>16}{'Expected':>11}")
    for option in result.plan:
        rates = f"{option.trace_hit_rate:>16.1%}{option.expected_hit_rate:>11.1%}"
        print(f"{format_size(option.fetch_bytes):>10}{option.experts:>10,}{rates}")
    if left_out := result.experts_past_disk_cache:
        print(f"--disk_cache has no room for {left_out:,} of the traces' experts. Better ones displace the least used.")
    if args.fetch is not None:
        print(f"Fetched {format_size(result.fetched_bytes)}.")
    else:
        print("--fetch SIZE carries it out." if result.plan[1:] else "There is nothing to fetch.")


def print_survey(found: Survey) -> None:
    def some(names: list[str]) -> str:
        more = [f"and {len(names) - SHOWN_FILES:,} more"] * (len(names) > SHOWN_FILES)
        return f"\n{'':13}".join([*names[:SHOWN_FILES], *more])

    limit = "" if found.disk_cache_bytes is None else f"; {format_size(found.disk_cache_bytes)} of them are kept"
    lacking = f", {format_size(found.missing_bytes)} not" if found.missing_bytes else ""
    rows = {
        "Model": found.repository and f"{found.repository} at {found.revision}",
        "Folders": some(found.folders),
        "Shards": f"{found.whole_shards} of {found.shards} whole; {format_size(found.present_bytes)} here{lacking}",
        "Layers": found.layers and f"{the_first(found.layers)}, without the head",
        "Share": found.share and "the experts of process {1} of {0}".format(*found.share),
        "Streaming": found.streaming
        and not found.share
        and f"{found.missing_experts:,} experts are fetched when routed to{limit}",
        "Missing": some(found.missing),
        "Damaged": some(found.damaged),
        "Cure": found.cure,
    }
    print_rows(rows)
