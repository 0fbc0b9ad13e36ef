def format_bytes(count: float) -> str:
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count:.0f} B"


def format_time(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.2f} {unit}"
    return f"{seconds * 1e6:.1f} us"


def format_energy(joules: float) -> str:
    for unit, size in (("MJ", 1e6), ("kJ", 1e3), ("J", 1), ("mJ", 1e-3)):
        if joules >= size:
            return f"{joules / size:.2f} {unit}"
    return f"{joules * 1e6:.1f} uJ"
