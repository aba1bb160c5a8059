# Fills the cache that sidecar.yaml uses, in eight parts. It mounts nothing, so it needs no privilege.
apiVersion: batch/v1
kind: Job
metadata:
  name: graftfs-warm
spec:
  completionMode: Indexed
  completions: 8
  parallelism: 8
  template:
    spec:
      restartPolicy: OnFailure
      containers:
        - name: warm
          image: graftfs:0.2.0
          command: [sh, -c, 'exec graftfs warm /recipe/recipe.yaml --part "$JOB_COMPLETION_INDEX/8"']
          volumeMounts:
            - {name: recipe, mountPath: /recipe}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: cache, mountPath: /var/cache/graftfs}
      volumes:
        - {name: recipe, configMap: {name: graftfs-recipe}}
        - {name: models, persistentVolumeClaim: {claimName: models}}
        - {name: cache, persistentVolumeClaim: {claimName: graftfs-cache}}
