use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::binding::Identity;

const GUESS: [u8; 48] = [0x39; 48];
const HISTORY: &str = "04000000000018db00000000abcdef01\n04000000000019db00000000abcdef01\n";

const PLAIN: Binding = Binding {
    owner: NO_OWNER,
    guest_policy: USUAL_GUEST_POLICY,
    firmware: Identity::Measurement([1; 48]),
};
const OWNED: Binding = Binding {
    owner: [2; 32],
    ..PLAIN
};

fn signed(key: u8, family: u8, image: u8) -> Binding {
    let firmware = Identity::IdBlock {
        key: [key; 48],
        family_id: [family; 16],
        image_id: [image; 16],
    };
    Binding { firmware, ..PLAIN }
}

/// Bindings that all have different keys.
fn bindings() -> [Binding; 7] {
    let debuggable = Binding {
        guest_policy: 0xb0000,
        ..PLAIN
    };
    let [a, b, c, d] =
        [(3, 0, 0), (4, 0, 0), (3, 1, 0), (3, 0, 1)].map(|(k, f, i)| signed(k, f, i));
    [PLAIN, OWNED, debuggable, a, b, c, d]
}

fn request(binding: Binding) -> Request<'static> {
    Request {
        binding,
        sealed_by: None,
        cpusvn: None,
        guess: &|| Ok(GUESS),
        notify: &|_| {},
    }
}

fn run(folder: &Path, binding: Binding) -> Opened {
    open(folder, &request(binding)).unwrap()
}

fn contents(folder: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let paths = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    paths.map(|it| (it.clone(), fs::read(it).ok())).collect()
}

/// Holds that the run is refused for `cause`, and that this changes nothing.
#[track_caller]
fn assert_refused(folder: &Path, request: &Request, cause: &str) {
    let before = contents(folder);
    let message = format!("{:#}", open(folder, request).unwrap_err());
    assert!(message.contains(cause), "{message}");
    assert_eq!(contents(folder), before);
}

fn version_1_folder() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let edited = format!(
        "\u{feff}{}\r\n",
        HISTORY.to_uppercase().replace('\n', "\r\n")
    );
    fs::write(folder.path().join("version"), "nestedsgx-state 1\r\n").unwrap();
    fs::write(folder.path().join("chip"), [7; 32]).unwrap();
    fs::write(folder.path().join("cpusvn"), edited).unwrap();
    folder
}

#[test]
fn a_folder_keeps_one_private_machine_even_when_runs_race() {
    let (top, old) = (tempfile::tempdir().unwrap(), version_1_folder());
    let new = top.path().join("new/state");
    for folder in [&new, old.path()] {
        let runs = std::thread::scope(|scope| {
            [(); 8]
                .map(|()| scope.spawn(|| run(folder, PLAIN)))
                .map(|run| run.join().unwrap())
        });
        assert!(runs.iter().all(|it| *it == run(folder, PLAIN)));
    }
    assert_ne!(run(&new, PLAIN).chip, run(top.path(), PLAIN).chip);
    assert_eq!(contents(&new).len(), 4);
    for path in contents(&new).into_keys() {
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0);
    }
}

#[test]
fn keys_stay_with_the_first_firmware() {
    let folder = tempfile::tempdir().unwrap();
    let first = run(folder.path(), OWNED);
    assert_eq!(first.measurement, Some([1; 48]));
    assert_eq!(run(folder.path(), OWNED.with_measurement([9; 48])), first);
}

#[test]
fn a_named_folder_refuses_every_other_binding() {
    for made in bindings() {
        let folder = tempfile::tempdir().unwrap();
        let first = run(folder.path(), made);
        for other in bindings().into_iter().filter(|it| *it != made) {
            assert_refused(folder.path(), &request(other), "would not get the keys");
        }
        let renaming = Request {
            sealed_by: Some(GUESS),
            ..request(made)
        };
        assert_refused(folder.path(), &renaming, "for a folder of version 1");
        assert_eq!(run(folder.path(), made), first);
    }
}

#[test]
fn each_binding_has_a_default_machine_and_all_but_the_plain_one_say_so() {
    let home = tempfile::tempdir().unwrap();
    for binding in bindings() {
        let said = RefCell::new(String::new());
        let first = Request {
            notify: &|text| said.borrow_mut().push_str(text),
            ..request(binding)
        };
        let first = open_default(home.path(), None, &first).unwrap();
        let folder = first.guest.parent().unwrap().to_str().unwrap();
        assert_eq!(said.borrow().contains(folder), binding != PLAIN);
        let upgraded = request(binding.with_measurement([9; 48]));
        assert_eq!(open_default(home.path(), None, &upgraded).unwrap(), first);
    }
    assert_eq!(contents(home.path()).len(), bindings().len());
    let named = |name| open_default(home.path(), Some(name), &request(OWNED)).unwrap();
    assert_ne!(named("a").chip, named("b").chip);
}

#[test]
fn whatever_is_missing_is_refused_and_not_made_anew() {
    let names = ["version", "chip", "machine.json", "guest"];
    // Each bit stands for a name. With all of them gone, the folder is empty and so new.
    for missing in 1..15 {
        let (folder, away) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        run(folder.path(), PLAIN);
        for (_, name) in (0..).zip(names).filter(|(bit, _)| missing >> bit & 1 == 1) {
            fs::rename(folder.path().join(name), away.path().join(name)).unwrap();
        }
        assert_refused(folder.path(), &request(PLAIN), "is missing: restore");
    }
    for name in ["version", "chip", "cpusvn"] {
        let folder = version_1_folder();
        fs::remove_file(folder.path().join(name)).unwrap();
        assert_refused(
            folder.path(),
            &request(PLAIN),
            &format!("`{name}` is missing"),
        );
    }
    let folder = version_1_folder();
    fs::remove_dir_all(run(folder.path(), PLAIN).guest).unwrap();
    assert_refused(folder.path(), &request(PLAIN), "is missing: restore");
}

#[test]
fn a_damaged_or_later_folder_is_refused_and_kept() {
    let folder = tempfile::tempdir().unwrap();
    let first = run(folder.path(), PLAIN);
    let record = fs::read_to_string(folder.path().join("machine.json")).unwrap();
    for (name, content, cause) in [
        ("chip", "short", "5 bytes"),
        ("chip", &"x".repeat(32), "has changed"),
        ("version", "nestedsgx-state 3", "state 3"),
        ("machine.json", &record[..100], "is damaged"),
        (
            "machine.json",
            &record.replacen("010101", "010102", 1),
            "has changed",
        ),
    ] {
        let path = folder.path().join(name);
        let whole = fs::read(&path).unwrap();
        fs::write(&path, content).unwrap();
        assert_refused(folder.path(), &request(PLAIN), cause);
        fs::write(&path, whole).unwrap();
    }
    let edited = format!("\u{feff}{}", record.replace('\n', "\r\n"));
    fs::write(folder.path().join("machine.json"), edited).unwrap();
    assert_eq!(run(folder.path(), PLAIN), first);

    for damaged in ["", "0400", &HISTORY[1..]] {
        let folder = version_1_folder();
        fs::write(folder.path().join("cpusvn"), damaged).unwrap();
        assert_refused(folder.path(), &request(PLAIN), "32 hex digits");
    }
}

#[test]
fn a_creation_that_was_cut_short_is_finished() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(UNFINISHED), "").unwrap();
    fs::write(folder.path().join("chip"), [7; 32]).unwrap();
    assert_eq!(run(folder.path(), PLAIN).chip, [7; 32]);
    assert_refused(folder.path(), &request(OWNED), "it has no owner");
}

#[test]
fn version_1_opens_for_every_binding_with_a_guest_folder_for_each() {
    let folder = version_1_folder();
    let runs = bindings().map(|binding| run(folder.path(), binding));
    for (binding, first) in bindings().into_iter().zip(runs) {
        assert_eq!(first.chip, [7; 32]);
        assert_eq!(first.measurement, binding.measurement().map(|_| GUESS));
        let copy = first.guest.join("cpusvn");
        assert_eq!(fs::read_to_string(&copy).unwrap(), HISTORY);
        fs::remove_file(&copy).unwrap();
        assert_eq!(run(folder.path(), binding), first);
        assert_eq!(fs::read_to_string(&copy).unwrap(), HISTORY);
    }
    assert_eq!(contents(folder.path()).len(), 4 + bindings().len());
}

#[test]
fn a_wrong_guess_at_the_firmware_can_be_corrected_and_taken_back() {
    let folder = version_1_folder();
    let name = |measurement| {
        let request = Request {
            sealed_by: Some(measurement),
            ..request(PLAIN)
        };
        open(folder.path(), &request).unwrap()
    };
    let (guessed, named) = (run(folder.path(), PLAIN), name([5; 48]));
    assert_eq!(named.measurement, Some([5; 48]));
    assert_ne!(named.guest, guessed.guest);
    assert_eq!(run(folder.path(), PLAIN), named);
    assert_eq!(name(GUESS), guessed);
}

#[test]
fn version_1_needs_no_history_if_the_run_names_its_cpusvn() {
    let folder = version_1_folder();
    fs::remove_file(folder.path().join("cpusvn")).unwrap();
    let naming = Request {
        cpusvn: Some([0; 16]),
        ..request(PLAIN)
    };
    assert!(contents(&open(folder.path(), &naming).unwrap().guest).is_empty());
    assert_refused(folder.path(), &request(PLAIN), "give --cpusvn");
}

#[test]
fn version_1_has_a_guest_folder_for_each_other_cpusvn() {
    let folder = version_1_folder();
    let guest = |line: &str| {
        let request = Request {
            cpusvn: Some(hex::FromHex::from_hex(line).unwrap()),
            ..request(PLAIN)
        };
        open(folder.path(), &request).unwrap().guest
    };
    let (earlier, current) = HISTORY.trim().split_once('\n').unwrap();
    assert_ne!(guest(earlier), guest(current));
    assert_eq!(guest(current), run(folder.path(), PLAIN).guest);
}
