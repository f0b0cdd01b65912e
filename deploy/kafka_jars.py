"""Finds Java and fetches Apache Kafka's jars with Maven. Run as a script, it only fills the cache."""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from local_process import ClusterError, run

KAFKA_VERSION = "4.4.0"
JAVA_NEEDED = 17

POM = f"""\
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>turnlog</groupId>
  <artifactId>local-kafka</artifactId>
  <version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka_2.13</artifactId>
      <version>{KAFKA_VERSION}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-simple</artifactId>
      <version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
"""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "turnlog-dev"


def find_java() -> str:
    advice = "Install it (Debian: apt install default-jre-headless; macOS: brew install openjdk)."
    home = os.environ.get("JAVA_HOME")
    java = (home and shutil.which("java", path=Path(home, "bin"))) or shutil.which("java")
    if not java:
        raise ClusterError(f"Kafka needs Java {JAVA_NEEDED} or newer, and none is on PATH. {advice}")
    version = re.search(r'version "(\d+)', run("run Java, which Kafka needs", [java, "-version"]))
    if version and int(version[1]) < JAVA_NEEDED:
        raise ClusterError(f"Kafka needs Java {JAVA_NEEDED} or newer, and {java} is older. {advice}")
    return java


def fetch_jars() -> Path:
    jars = cache_folder() / f"kafka-{KAFKA_VERSION}"
    if jars.is_dir():
        return jars
    if not (maven := shutil.which("mvn")):
        raise ClusterError(
            "Maven fetches Kafka the first time, and mvn is not on PATH. "
            "Install it (Debian: apt install maven; macOS: brew install maven)."
        )
    print(f"Fetching Apache Kafka {KAFKA_VERSION} into {jars}", file=sys.stderr)
    jars.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=jars.parent) as stage:
        Path(stage, "pom.xml").write_text(POM, "utf-8")
        goal = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
        run("fetch Kafka with Maven", [maven, "--batch-mode", "--quiet", goal], cwd=stage)
        # One rename, so that an interrupted or concurrent fetch never leaves half a cache.
        try:
            Path(stage, "target", "dependency").rename(jars)
        except OSError:
            if not jars.is_dir():
                raise
    return jars


if __name__ == "__main__":
    try:
        find_java()
        fetch_jars()
    except ClusterError as error:
        sys.exit(str(error))
