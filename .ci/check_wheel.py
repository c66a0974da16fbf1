"""Check that the command works outside the checkout, from a built wheel and from a git URL."""

import os
import site
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
SERVED_PATHS = (
    "healthz",
    "explore",
    "assets/app.js",
    "assets/vendor/bootstrap.min.css",
    "assets/vendor/fonts/bootstrap-icons.woff2",
)


def check_installation(requirement: str, directory: Path) -> None:
    """Install into a new environment that uses this one's dependencies, but not its editable Nichelens."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory / "env"], check=True)
    python, command = directory / "env/bin/python", directory / "env/bin/nichelens"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", requirement], check=True
    )
    (site_directory,) = directory.glob("env/lib/*/site-packages")
    (site_directory / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    run_options = {
        "cwd": directory,
        "env": os.environ | {"NICHELENS_LIBRARY": str(directory / "library"), "PYTHONPATH": ""},
    }
    demo_script = (
        "from nichelens.models import demo; assert demo.__file__.startswith(sys.prefix), demo.__file__;"
        "demo.add_demo(demo.Library(), demo.simulate_atlas(200, 50))"
    )
    subprocess.run([python, "-c", f"import sys; {demo_script}"], check=True, **run_options)
    subprocess.run(
        [command, "analyze", "colocalization", "Demo cortex (spatial)", "--out", "pairs.csv"], check=True, **run_options
    )
    assert (site_directory / "nichelens" / "models" / "py.typed").exists()
    assert (site_directory / "nichelens" / "data" / "core" / "gene_symbols.tsv.xz").exists()
    assert (site_directory / "nichelens" / "data" / "export" / "r" / "tables.R").exists()
    subprocess.run(
        [command, "figure", "pairs.pdf", "colocalization", "--dataset", "Demo cortex (spatial)"],
        check=True,
        **run_options,
    )
    assert b"LiberationSans" in (directory / "pairs.pdf").read_bytes()
    assert "log2_enrichment" in (directory / "pairs.csv").read_text()
    with subprocess.Popen(
        [command, "serve", "--port", "0", "--no-browser"], stdout=subprocess.PIPE, text=True, **run_options
    ) as server:
        try:
            url = next(token for line in server.stdout for token in line.split() if token.startswith("http://"))
            root, _, query = url.partition("?")
            for path in SERVED_PATHS:
                assert urllib.request.urlopen(f"{root}{path}?{query}").read(), path
        finally:
            server.kill()
    print(f"Works when installed from {requirement}")


with tempfile.TemporaryDirectory() as wheel_directory:
    subprocess.run(
        [sys.executable, "-m", "build", "--outdir", wheel_directory, CHECKOUT], check=True, stdout=subprocess.DEVNULL
    )
    for source in str(next(Path(wheel_directory).glob("*.whl"))), f"git+{CHECKOUT.as_uri()}":
        with tempfile.TemporaryDirectory() as install_directory:
            check_installation(source, Path(install_directory))
