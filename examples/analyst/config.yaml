# An analyst keeps a data frame from turn to turn, and hands back charts.
sandbox:
  enabled: requires-ak-sandbox>=0.3
  profiles:
    default:
      type: bubblewrap
      policy:
        network_egress: deny
        timeout: 15
        package_install: {timeout: 300}
      bubblewrap:
        stateful: true
        # run.py puts the index that this machine's pip uses here.
        package_registries: {python: "https://mirror.example.com/simple/"}
