apiVersion: v2
name: instar
description: One Instar run, as five services on a NATS bus
type: application
version: 0.2.1
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
