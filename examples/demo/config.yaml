sandbox:
  enabled: requires-ak-sandbox
  profiles:
    default:
      type: bubblewrap
      policy:
        network_egress: deny
        package_install:
          timeout: 300
          deny: {python: [reqeusts]}
      bubblewrap:
        package_installers: {python: [pip, install]}
        # run.py puts the index that this machine's pip uses here.
        package_registries: {python: "https://mirror.example.com/simple/"}
