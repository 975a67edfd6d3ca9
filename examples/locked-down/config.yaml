# Python only, a short list of packages, one outside host, and a record of everything.
sandbox:
  enabled: requires-ak-sandbox>=0.3
  audit_log: stderr
  profiles:
    default:
      type: bubblewrap
      policy:
        network_egress: allowlist
        network_allow: ["api.example.com:443"]
        languages: [python]
        timeout: 30
        package_install:
          timeout: 300
          allow: {python: [humanize, "acme-*"]}
          deny: {python: ["humanize<4"]}
      bubblewrap:
        pids_limit: 256
        # run.py puts the index that this machine's pip uses here.
        package_registries: {python: "https://mirror.example.com/simple/"}
