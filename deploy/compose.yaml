# One server on every GPU of this machine, with PostgreSQL. Put both secrets in deploy/.env:
#   printf 'GRAPHREEL_TOKEN=%s\nPOSTGRES_PASSWORD=%s\n' $(openssl rand -hex 32) $(openssl rand -hex 32)
name: graphreel

services:
  graphreel:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    image: graphreel
    command: [serve, --device, cuda]
    environment:
      GRAPHREEL_TOKEN: ${GRAPHREEL_TOKEN:?set it in deploy/.env}
      GRAPHREEL_DATABASE: postgresql://graphreel@postgres/graphreel
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in deploy/.env}
    ports:
      - 127.0.0.1:8000:8000 # plain HTTP: put a TLS proxy in front before opening it further
    volumes:
      - data:/var/lib/graphreel
      - cache:/var/cache/graphreel
    tmpfs: [/tmp]
    read_only: true
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits:
      memlock: -1
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    depends_on:
      postgres:
        condition: service_healthy
    # The drain, then time to save state.
    stop_grace_period: 2m
    restart: unless-stopped

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: graphreel
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in deploy/.env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, since the image's first, temporary server answers on the socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=graphreel]
      interval: 2s
      retries: 30
    restart: unless-stopped

volumes:
  data:
  cache:
  postgres:
