"""Prints Markdown tables, a row at a time."""

import statistics


def row(*cells: object, header: bool = False) -> None:
    line = f"| {' | '.join(map(str, cells))} |"
    print(f"\n{line}\n{'|---' * len(cells)}|" if header else line, flush=True)


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
