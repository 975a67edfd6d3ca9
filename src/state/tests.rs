use std::fs;

use super::*;

fn file_of(folder: &Path, id: &str) -> PathBuf {
    Folder::new(folder).path().join(Folder::name("docker", id))
}

async fn approve(records: &Records, spec: &str) -> Vec<String> {
    let specs = [spec.to_owned()];
    records.update("box", move |record| record.approve("python", &specs)).await
}

#[tokio::test(flavor = "multi_thread")]
async fn workers_that_meet_lose_no_change() {
    let folder = tempfile::tempdir().unwrap();
    let worker = |number| {
        let records = Records::new(Some(folder.path()), "docker");
        tokio::spawn(async move {
            for turn in 0..5 {
                approve(&records, &format!("p{number}-{turn}")).await;
            }
        })
    };

    futures_util::future::try_join_all((0..4).map(worker)).await.unwrap();

    let record = Records::new(Some(folder.path()), "docker").read("box").await.unwrap();
    assert_eq!(record.approvals.get("python").unwrap().len(), 20);
}

#[tokio::test]
async fn a_record_of_a_later_format_is_left_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    require(folder.path()).unwrap();
    let later = r#"{"v":2,"approvals":7}"#;
    fs::write(file_of(folder.path(), "box"), later).unwrap();
    let records = Records::new(Some(folder.path()), "docker");

    approve(&records, "a").await;

    assert_eq!(approve(&records, "b").await, ["a"]);
    assert_eq!(fs::read_to_string(file_of(folder.path(), "box")).unwrap(), later);
}

#[tokio::test]
async fn fields_that_a_later_release_added_are_kept_and_a_torn_file_is_made_again() {
    let folder = tempfile::tempdir().unwrap();
    require(folder.path()).unwrap();
    let records = Records::new(Some(folder.path()), "docker");
    for (stored, is_kept) in [
        (r#"{"v":1,"jobs":[1]}"#, true),
        (r#"{"v":1,"jobs":["#, false),
        (r#"{"v":1,"used_at":"x"}"#, false),
    ] {
        fs::write(file_of(folder.path(), "box"), stored).unwrap();

        approve(&records, "a").await;

        let written = fs::read_to_string(file_of(folder.path(), "box")).unwrap();
        assert!(written.contains(r#""python":["a"]"#), "{written}");
        assert_eq!(written.contains(r#""jobs":[1]"#), is_kept);
    }
}

#[tokio::test]
async fn what_cannot_be_written_is_remembered_and_saved_once_it_can_be() {
    let folder = tempfile::tempdir().unwrap();
    let state_dir = folder.path().join("state");
    fs::write(&state_dir, "in the way").unwrap();
    assert_eq!(require(&state_dir).unwrap_err().code(), ErrorCode::StateDir.name());
    let records = Records::new(Some(&state_dir), "docker");
    approve(&records, "a").await;

    fs::remove_file(&state_dir).unwrap();
    approve(&records, "b").await;

    assert_eq!(approve(&Records::new(Some(&state_dir), "docker"), "c").await, ["a", "b"]);
}

#[tokio::test]
async fn only_the_record_of_a_sandbox_that_must_have_ended_is_pruned() {
    let folder = tempfile::tempdir().unwrap();
    let records = Records::new(Some(folder.path()), "docker");
    let days = |count: u64| Duration::from_secs(count * 24 * 3600);
    for (id, idle_limit, age) in [
        ("ended", 1800, 2),
        ("recent", 1800, 0),
        ("lasting", 0, 99),
        ("slow", days(7).as_secs(), 9),
    ] {
        records.update(id, move |record| record.idle_timeout = idle_limit).await;
        let file = fs::File::open(file_of(folder.path(), id)).unwrap();
        file.set_modified(std::time::SystemTime::now() - days(age)).unwrap();
    }

    Folder::new(folder.path()).prune().unwrap();

    let left = ["ended", "recent", "lasting", "slow"].map(|id| file_of(folder.path(), id).exists());
    assert_eq!(left, [false, true, true, true]);
}

#[tokio::test]
async fn a_change_that_had_to_wait_does_not_undo_another_workers() {
    let folder = tempfile::tempdir().unwrap();
    let state_dir = folder.path().join("state");
    let [ours, theirs] = [(); 2].map(|()| Records::new(Some(&state_dir), "docker"));
    let install = |name: &'static str| {
        move |record: &mut SandboxRecord| {
            record
                .add_packages(vec![Package { name: name.into(), ..Package::default() }], |_| false)
        }
    };
    fs::write(&state_dir, "in the way").unwrap();
    ours.update("box", install("a")).await;
    fs::remove_file(&state_dir).unwrap();
    theirs.update("box", install("b")).await;

    ours.update("box", |_| ()).await;

    let packages = theirs.read("box").await.unwrap().packages;
    assert_eq!(Vec::from_iter(packages.iter().map(|package| &package.name)), ["b", "a"]);
}

#[test]
fn carried_packages_stay_when_an_unfinished_install_is_undone() {
    let package = |name: &str| Package { name: name.into(), ..Package::default() };
    let mut record = SandboxRecord {
        packages: vec![package("half")],
        before_install: Some(Vec::new()),
        ..SandboxRecord::default()
    };

    record.add_carried(vec![package("carried")], |_| false);
    record.end_install(true);

    assert_eq!(record.packages, [package("carried")]);
}
