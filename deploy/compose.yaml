# tideover in front of a game server. From the repository's root:
#   GAME_IMAGE=your/server docker compose -f deploy/compose.yaml up --build
services:
  tideover:
    build: ..
    ports:
      - "7000:7000"
      - "127.0.0.1:9901:9901"
    configs:
      - source: tideover
        target: /etc/tideover/tideover.toml
    volumes:
      - state:/var/lib/tideover
    # Also makes Compose stop tideover first, so that pending requests still have a server.
    depends_on: [game]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits:
      nofile: 262144
    stop_grace_period: 30s
    restart: unless-stopped
    environment:
      GAME_HOST: game
      TIDEOVER_ADMIN: 0.0.0.0:9901

  game:
    image: ${GAME_IMAGE:?the image of your server, which listens on port 9000}

configs:
  tideover:
    file: tideover.toml

volumes:
  state:
