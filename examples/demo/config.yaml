sandbox:
  enabled: requires-ak-sandbox>=0.3
  profiles:
    default:
      type: bubblewrap
      policy:
        network_egress: deny
        package_install:
          timeout: 300
          commands: true
          # That release is harmless, and stands for one that you have learnt is not.
          deny: {python: [reqeusts, "humanize==4.9.0"]}
      bubblewrap:
        package_installers: {python: [pip, install]}
        # run.py puts the index that this machine's pip uses here.
        package_registries: {python: "https://mirror.example.com/simple/"}
    # run.py starts the service at this address, and gives the application its key.
    crm:
      type: bubblewrap
      policy:
        network_egress: allowlist
        network_allow: [127.0.0.7]
      bubblewrap:
        secrets:
          CRM_KEY: {from_env: CRM_KEY, hosts: [127.0.0.7]}
