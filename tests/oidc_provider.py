"""A real OpenID provider: npm's oidc-provider, installed into a cache. Run as a script, it does only that."""

import contextlib
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from kafka_jars import cache_folder

VERSION = "8.8.1"  # the last line that runs on Debian's Node.js 18
CLIENT_SECRET = "only-for-tests"


def install():
    folder = cache_folder() / f"oidc-provider-{VERSION}"
    if not folder.is_dir():
        print(f"Installing oidc-provider into {folder}", file=sys.stderr)
        npm = shutil.which("npm")
        assert npm, "the OpenID provider is installed with npm, which is not on PATH"
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (stage := Path(scratch, "provider")).mkdir()
            options = ["--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund", "--loglevel=error"]
            subprocess.run(
                [npm, "install", "--prefix", stage, *options, f"oidc-provider@{VERSION}"], check=True
            )
            stage.rename(folder)
    return folder


@contextlib.contextmanager
def running(*origins):
    """Yields the settings for a dashboard at one of these origins. The provider ends with its stdin."""
    redirects = [f"{origin}/auth/callback" for origin in origins]
    command = ["node", Path(__file__).with_suffix(".mjs"), install(), CLIENT_SECRET, *redirects]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        issuer = next((line.split()[1] for line in process.stdout if line.startswith("issuer ")), None)
        assert issuer, f"the provider exited {process.wait()}"
        yield {
            "TURNLOG_OIDC_ISSUER": issuer,
            "TURNLOG_OIDC_CLIENT_ID": "turnlog",
            "TURNLOG_OIDC_CLIENT_SECRET": CLIENT_SECRET,
        }


def authorize(client, url, login):
    """Fills in the provider's forms with an httpx client. Returns the callback's URL, not yet visited."""
    answer = client.get(url)
    while "/auth/callback?" not in (onward := answer.headers.get("location", "")):
        if onward:
            answer = client.get(answer.url.join(onward))
        else:
            prompt = re.search(r'name="prompt" value="(\w+)"', answer.text)[1]
            answer = client.post(answer.url, data={"prompt": prompt, "login": login, "password": "any"})
    return onward


if __name__ == "__main__":
    install()
