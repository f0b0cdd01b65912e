# The image of every turnlog service in compose.yaml. Build it from the repository's root.
FROM python:3.11-slim AS build
COPY . /source
RUN python -m venv /opt/turnlog \
    && /opt/turnlog/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[oidc,parquet]"

FROM python:3.11-slim
COPY --from=build /opt/turnlog /opt/turnlog
# A new volume takes its owner and mode from here. 1000 is also the user of Kafka's image.
RUN useradd --uid 1000 --create-home turnlog \
    && install -d -o 1000 -g 1000 -m 700 /secrets/authority /secrets/kafka /secrets/postgres \
        /secrets/admin /secrets/worker /secrets/dashboard
ENV PATH=/opt/turnlog/bin:$PATH PYTHONUNBUFFERED=1
USER 1000
WORKDIR /home/turnlog
ENTRYPOINT ["turnlog"]
CMD ["worker"]
