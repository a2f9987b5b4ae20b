# A relay and three nodes. Each node has a network to itself, so they can meet only through the relay.
#
#   docker compose up --detach --wait
#   docker compose exec bob bus peers

x-bus: &bus
  image: bus
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges"]

x-node: &node
  <<: *bus
  depends_on: [relay]
  healthcheck: { test: [CMD, role, check, node], interval: 5s, start_period: 30s }

services:
  relay:
    <<: *bus
    build: .
    command: [role, relay]
    networks: [alice, bob, carol]
    volumes: ["relay:/data", "share:/share"]
    healthcheck: { test: [CMD, role, check, relay], interval: 5s }
  alice:
    <<: *node
    command: [role, founder, alice, bob, carol]
    networks: [alice]
    volumes: ["alice:/data", "share:/share"]
  bob:
    <<: *node
    command: [role, member, bob]
    networks: [bob]
    volumes: ["bob:/data", "share:/share"]
  carol:
    <<: *node
    command: [role, member, carol]
    networks: [carol]
    volumes: ["carol:/data", "share:/share"]

networks:
  alice: { internal: true }
  bob: { internal: true }
  carol: { internal: true }

volumes: { relay: {}, alice: {}, bob: {}, carol: {}, share: {} }
