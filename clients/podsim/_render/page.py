"""The frame of a self-contained page, and the shapes of its plots. All text in them is escaped."""

from collections.abc import Iterable
from html import escape

# Every rule is under `&`, the frame, so that none changes the notebook that a report is shown in.
_STYLE = """
& { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: white }
& { max-width: 1120px; margin: 0 auto; padding: 16px }
& h1 { font-size: 24px; margin: 0 } & h2 { font-size: 17px; margin: 22px 0 6px }
& .pair { display: grid; grid-template-columns: 1fr 1fr; gap: 24px }
& svg { width: 100%; font-size: 12px } & svg text { fill: #47536b }
& pre, & li { white-space: pre-wrap; overflow-wrap: anywhere } & li { margin-bottom: 8px }
& table { width: 100%; border-collapse: collapse; font-size: 13px; table-layout: auto }
& td { padding: 2px 12px 2px 0; border-top: 1px solid #e3e8f0; overflow-wrap: anywhere }
& td { text-align: left } & td:nth-child(-n+2) { text-align: right; white-space: nowrap; width: 1% }
& small { color: #47536b }
& i { display: inline-block; width: 10px; height: 10px; margin: 0 4px 0 12px }
""".replace("&", ".podsim")


def framed(title: str, body: Iterable[str]) -> str:
    parts = "\n".join([f"<h1>podsim: {escape(title)}</h1>", *body])
    # Or a notebook would take what lies between two dollars for mathematics.
    return f'<div class="podsim tex2jax_ignore mathjax_ignore"><style>{_STYLE}</style>{parts}</div>'


def whole(title: str, body: Iterable[str]) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; '
        f"style-src 'unsafe-inline'\"><title>podsim: {escape(title)}</title>\n"
        f"{framed(title, body)}</html>\n"
    )


def svg(width: float, height: float, shapes: Iterable[str]) -> str:
    return f'<svg viewBox="0 0 {width} {height}" role="img">{"".join(shapes)}</svg>'


def shape(tag: str, tip: str = "", **attributes: float | str) -> str:
    values = (f'{k}="{f"{x:.2f}" if isinstance(x, float) else x}"' for k, x in attributes.items())
    title = f"<title>{escape(tip)}</title>" if tip else ""
    return f"<{tag} {' '.join(values)}>{title}</{tag}>"


def label(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
