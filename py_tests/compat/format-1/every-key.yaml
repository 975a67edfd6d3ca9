# Every key that 0.1.0 adds, on every block that takes it, with a value other than its default.
sandbox:
  enabled: requires-ak-sandbox
  deployment: every-key
  profiles:
    default:
      type: docker
      policy:
        languages: [python, node]
        package_install:
          ecosystems: [python, node]
          timeout: 200
          allow: {node: ["@types/*"]}
          deny: {python: [badlib, "otherlib==1.2.3"]}
          min_release_age: 7d
          install_scripts: true
      docker: &container
        <<: &gateway
          <<: &installer
            package_installers: {python: [uv, pip, install], node: [npm, install]}
            package_rules: {python: lab.plugins.OnlyLab}
            max_output_bytes: 1001
            max_file_bytes: 1002
          package_registries:
            python: "https://mirror.example.com/simple/"
            node: {url: "https://mirror.example.com/npm/", credentials_env: MIRROR_LOGIN}
          package_cache_dir: /var/cache/packages
          package_cache_bytes: 1005
          max_package_bytes: 1003
          max_install_bytes: 1004
        language_runtimes: {python: [python3, -c], node: [node, -e]}
        shell: false
        runner_idle_timeout: 30
        runner_max_age: 90
    kubernetes: {type: kubernetes, kubernetes: {<<: *container, automount_service_account_token: false}}
    plain_docker: {type: docker, docker: {resident_runner: false}}
    plain_kubernetes: {type: kubernetes, kubernetes: {resident_runner: false}}
    local: {type: local_subprocess, local_subprocess: *gateway}
    e2b: {type: e2b, e2b: *installer}
    daytona: {type: daytona, daytona: *installer}
    ssm: {type: ec2_ssm, environment: attached, ec2_ssm: {attach_to: i-0, max_output_bytes: 1001}}
    short:
      type: docker
      policy: {languages: Python, package_install: {ecosystems: [pip, npm], deny: {pip: badlib}}}
      docker: {package_installers: {Python: pip install, npm: npm install}}
