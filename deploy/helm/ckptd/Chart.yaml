apiVersion: v2
name: ckptd
description: A training Job that resumes from its newest good save, and engines that follow it
version: 1.0.0
kubeVersion: ">=1.29.0-0"
