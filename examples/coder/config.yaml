# A coding agent installs a project's dependencies and runs its tests.
sandbox:
  enabled: requires-ak-sandbox>=0.3
  profiles:
    default:
      type: bubblewrap
      policy:
        network_egress: deny
        package_install: {timeout: 300, build_from_source: true}
      bubblewrap:
        shell: [bash, -o, pipefail, -c]
        # run.py puts the index that this machine's pip uses here.
        package_registries: {python: "https://mirror.example.com/simple/"}
