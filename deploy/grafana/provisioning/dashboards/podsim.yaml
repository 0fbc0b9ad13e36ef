apiVersion: 1
providers:
  - name: podsim
    type: file
    folder: podsim
    options:
      path: $PODSIM_DASHBOARDS
