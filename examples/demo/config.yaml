sandbox:
  enabled: requires-ak-sandbox
  profiles:
    default:
      type: local_subprocess
      policy:
        package_install:
          ecosystems: [python]
          timeout: 300
      local_subprocess:
        package_installers:
          python: [pip, install]
