"""JSON Pointers, as RFC 6901 defines them."""


def format_pointer(*path: str | int) -> str:
    return "".join(f"/{str(segment).replace('~', '~0').replace('/', '~1')}" for segment in path)


def parse_pointer(pointer: str) -> tuple[str, ...]:
    return tuple(
        segment.replace("~1", "/").replace("~0", "~") for segment in pointer.split("/")[1:]
    )
