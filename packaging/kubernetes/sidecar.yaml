# A server with graftfs beside it. Needs Kubernetes 1.29, where an init container can keep running.
apiVersion: v1
kind: ConfigMap
metadata:
  name: graftfs-recipe
data:
  recipe.yaml: |
    from: /models/finetune
    steps:
      - quantize: fp8
---
apiVersion: v1
kind: Pod
metadata:
  name: server
spec:
  # So that a reload can see which files the server still has mapped.
  shareProcessNamespace: true
  initContainers:
    - name: graftfs
      # Without a tag, Kubernetes would pull at every start and ignore an image built on the node.
      image: graftfs:0.2.0
      restartPolicy: Always
      command: [sh, -c]
      args:
        - mkdir -p /views/model;
          cp -n /usr/lib/graftfs/libgraftfs-preload.so /views/;
          exec graftfs mount --foreground /recipe/recipe.yaml /views/model -o allow_other
      securityContext:
        privileged: true
      # The server starts only once this passes. An hour leaves time for pins and downloads.
      startupProbe:
        exec: {command: [graftfs, status, /views/model]}
        periodSeconds: 2
        failureThreshold: 1800
      readinessProbe:
        exec: {command: [graftfs, status, /views/model]}
        timeoutSeconds: 10
      volumeMounts:
        - {name: views, mountPath: /views, mountPropagation: Bidirectional}
        - {name: recipe, mountPath: /recipe}
        - {name: models, mountPath: /models, readOnly: true}
        - {name: cache, mountPath: /var/cache/graftfs}
  containers:
    - name: server
      image: vllm/vllm-openai:v0.32.0
      args: [/views/model]
      env:
        - {name: LD_PRELOAD, value: /views/libgraftfs-preload.so}
      resources:
        limits: {nvidia.com/gpu: 1}
      volumeMounts:
        # The mount point's parent, so that the server sees the new mount after a sidecar restart.
        - {name: views, mountPath: /views, mountPropagation: HostToContainer}
        # The preload library opens these at the paths that the sidecar sees.
        - {name: models, mountPath: /models, readOnly: true}
        - {name: cache, mountPath: /var/cache/graftfs, readOnly: true}
  volumes:
    - {name: views, emptyDir: {}}
    - {name: recipe, configMap: {name: graftfs-recipe}}
    - {name: models, persistentVolumeClaim: {claimName: models}}
    - {name: cache, persistentVolumeClaim: {claimName: graftfs-cache}}
