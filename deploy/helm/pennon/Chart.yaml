apiVersion: v2
name: pennon
description: A Lance REST Namespace server with partitioned namespaces and scoped credentials
version: 0.1.0
appVersion: 0.1.0
# The first release in which a preStop hook can sleep.
kubeVersion: ">=1.30.0-0"
