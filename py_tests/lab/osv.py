"""Made-up advisories in the OSV format: as exports, and from a stand-in for the API."""

import json
import time
import zipfile

from lab.servers import Handler

NAMES = {"python": "PyPI", "node": "npm"}
CRITICAL = "CVSS:3.1/AV:N/AC:L/PR:N/UI:N/S:U/C:H/I:H/A:H"


def record(id, name, *events, ecosystem=None, versions=(), severity=None, **fields):
    """A record about `name`, in both ecosystems unless one is given. An event is such as `fixed 1.2`."""
    ranges = [{"type": "ECOSYSTEM", "events": [dict([event.split()]) for event in events]}] if events else []
    affected = [
        {"package": {"ecosystem": osv_name, "name": name}, "ranges": ranges, "versions": list(versions)}
        for ours, osv_name in NAMES.items()
        if ecosystem in (None, ours)
    ]
    rating = {"database_specific": {"severity": severity}} if severity else {}
    return {"id": id, "modified": "2026-01-01T00:00:00Z", "affected": affected} | rating | fields


def write_exports(folder, records):
    """Replaces both exports, as a download that is moved into place does."""
    for osv_name in NAMES.values():
        (folder / osv_name).mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(partial := folder / osv_name / "partial", "w", zipfile.ZIP_DEFLATED) as export:
            for one in [record("MAL-0", "lab-other", "introduced 0"), *records]:
                export.writestr(f"{one['id']}.json", json.dumps(one))
        partial.replace(folder / osv_name / "all.zip")


class Osv:
    """Both kinds of source, with the same records.

    `faults` maps a package's name to a status, a body, or "hang". The API gives `page_size` records a page, after
    a page that has only a token, or with `None`, all at once.
    """

    def __init__(self, folder):
        self.folder, self.url, self.records = folder, None, []
        self.asked, self.faults, self.delay, self.authorization = [], {}, 0, None
        self.page_size = 2
        self.publish()

    def publish(self, *records):
        self.records += records
        write_exports(self.folder, self.records)

    def source(self, kind, **keys):
        return {
            "package_advisories": ({"url": self.url} if kind == "api" else {"path": str(self.folder)}) | keys
        }

    def answer(self, query):
        found = [
            one for one in self.records if query["package"] in [entry["package"] for entry in one["affected"]]
        ]
        if self.page_size is None:
            return {"vulns": found}
        if "page_token" not in query:
            return {"next_page_token": "0"} if found else {}
        start = int(query["page_token"])
        end = start + self.page_size
        more = {"next_page_token": str(end)} if found[end:] else {}
        return {"vulns": found[start:end]} | more

    def handler(osv):
        class Request(Handler):
            def do_POST(self):
                query = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                osv.asked.append(name := query["package"]["name"])
                time.sleep(osv.delay)
                fault = osv.faults.get(name)
                if self.path != "/v1/query":
                    self.reply(404)
                elif osv.authorization not in (None, self.headers["Authorization"]):
                    self.reply(401)
                elif isinstance(fault, int):
                    self.reply(fault)
                elif fault == "hang":
                    while osv.faults:
                        time.sleep(0.05)
                else:
                    body = json.dumps(osv.answer(query)).encode() if fault is None else fault
                    self.reply(200, body, Content_Type="application/json")

        return Request
