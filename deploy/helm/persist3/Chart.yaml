apiVersion: v2
name: persist3
description: Stateless replicas of the persist3 guardrail proxy, in front of your vLLM and Redis
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
