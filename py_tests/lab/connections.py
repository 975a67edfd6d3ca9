"""What the tests of reaching an engine and a cluster share."""

import subprocess


async def works(app, backend, **block):
    manager = app.start(backend.profile(scope="per_runtime", **block))
    try:
        await manager.upload("file", b"x" * 300_000)
        return (await manager.execute(command="wc -c < file")).stdout == "300000\n"
    finally:
        await app.close()


def certificates(folder):
    """A new authority, with a server's and a client's certificate."""
    folder.mkdir()
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    leaf = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1"
    for options in (
        "-subj /CN=ca -keyout ca.key -out ca.pem",
        f"-subj /CN=server -keyout server.key -out server.pem {leaf}",
        f"-subj /CN=client -keyout key.pem -out cert.pem {leaf}",
    ):
        subprocess.run(f"{request} {options}".split(), cwd=folder, check=True, capture_output=True)
    return folder
