# tideover in front of a game server. From the repository's root:
#   export GAME_IMAGE=your/server ADMIN_TOKEN="$(openssl rand -hex 16)"
#   docker compose -f deploy/compose.yaml up --build
# The status page is at http://localhost:9901, with any user name and the token as the password.
services:
  tideover:
    build: ..
    ports:
      - "7000:7000"
      - "127.0.0.1:9901:9901"
    volumes:
      - ./config:/etc/tideover:ro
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
      ADMIN_TOKEN: ${ADMIN_TOKEN:?a secret of 16 characters or more, for the admin port}

  game:
    image: ${GAME_IMAGE:?the image of your server, which listens on port 9000}

volumes:
  state:
