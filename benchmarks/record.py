"""Keep each finished measurement, so that a run resumes, and write tables into the docs."""

import argparse
import json
import re
import signal
import statistics
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
DATA = ROOT.parent / "shared" / "data"


class _OutOfTime(BaseException):
    pass


def run_parts(*parts):
    """Call those that the command line names, by default all, on one thread."""
    named = {x.__name__: x for x in parts}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help=f"any of {list(named)}; by default all")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name in parser.parse_args().parts or named:
        named[name]()


def remembered(benchmark, key, measure):
    """The JSON result of ``measure()``, measured only if no earlier run finished it."""
    path = RESULTS / benchmark / (re.sub(r"[^\w.=-]+", "_", key) + ".json")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(measure()))
        partial.replace(path)
        print(benchmark, key, path.read_text()[:300], flush=True)
    return json.loads(path.read_text())


@contextmanager
def patience(seconds):
    """Raise `TimeoutError` after so much CPU time. Nothing in a fit can catch it by mistake."""

    def give_up(*_):
        raise _OutOfTime

    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    except _OutOfTime:
        raise TimeoutError from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def timed(work, repeats=5):
    """Seconds of the first call, then the median, least and most of ``repeats`` warm ones."""
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    first, *warm = seconds
    warm = warm or [first]
    return {"first": first, "median": statistics.median(warm), "min": min(warm), "max": max(warm)}


def span(values):
    """The median, with the range."""
    return f"{statistics.median(values):.2g} ({min(values):.2g} to {max(values):.2g})"


def table(header, rows):
    """A Markdown table, with floats to three significant digits."""

    def line(cells):
        texts = (f"{float(f'{c:.3g}'):g}" if isinstance(c, float) else str(c) for c in cells)
        return "| " + " | ".join(text.replace("|", "\\|") for text in texts) + " |"

    return "\n".join([line(header), "|" + "---|" * len(header), *map(line, rows)])


def write_section(name, text, page="figures.md"):
    """Replace what stands between ``<!-- name -->`` and ``<!-- /name -->`` on a docs page."""
    path = ROOT / "docs" / page
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = (path.read_text() if path.exists() else "").partition(start)
    after = rest.partition(end)[2] or "\n"
    path.write_text(f"{before}{start}\n{text}\n{end}{after}")
    print(text)
