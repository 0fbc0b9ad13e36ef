# From the repository's root: docker build -f deploy/Dockerfile -t podsim .
FROM python:3.13-slim

COPY . /src
RUN python -m pip install --no-cache-dir --constraint /src/constraints.txt /src
RUN useradd --create-home --uid 1000 podsim && install -d -o podsim /state

USER 1000
WORKDIR /home/podsim
EXPOSE 8470 8431 9464
HEALTHCHECK --start-period=120s CMD ["podsim", "status"]
CMD ["podsim", "up", "--foreground", "--slice", "v5e-8", "--state-dir", "/state", "--host", "0.0.0.0", "--port", "8470"]
