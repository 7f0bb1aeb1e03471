//! `nestedsgx list` shows what a program has loaded.

use super::assert_fails;
use crate::run::shell;
use nestedsgx_rig::{Cases, Run, Suite, cases, nestedsgx, root};
use serde_json::Value;

pub fn suite() -> Box<dyn Cases> {
    let cases = cases![
        outside_a_guest_it_points_to_doctor,
        enclaves_are_shown_while_they_exist,
    ];
    Suite::new("command::list", || ()).cases(cases).boxed()
}

fn outside_a_guest_it_points_to_doctor(_: &mut ()) {
    let output = nestedsgx().arg("list").run();
    assert_fails(&output, 1, "nestedsgx doctor");
}

fn enclaves_are_shown_while_they_exist(_: &mut ()) {
    let script = "set -e; nestedsgx list --json
        build/cli/tests/hold.app build/examples/secret/vault.enclave 'nestedsgx list --json && nestedsgx list >/run/table'
        nestedsgx list --json; cat /run/table";
    let stdout = shell(&["--epc", "32M"], script)
        .current_dir(root())
        .run()
        .ok();
    let mut values = serde_json::Deserializer::from_str(&stdout).into_iter::<Value>();
    let [before, expected, during, after] = [(); 4].map(|()| values.next().unwrap().unwrap());
    let table: Vec<_> = stdout[values.byte_offset()..].trim().lines().collect();

    assert_eq!(before["enclaves"], Value::Array(vec![]));
    assert_eq!(before["epc"]["pages"], 8192);
    assert_eq!(after, before);
    let [called, loading] = &during["enclaves"].as_array().unwrap()[..] else {
        panic!("{during}")
    };
    for key in ["pid", "size", "mrenclave"] {
        assert_eq!(called[key], expected[key], "{key}");
    }
    assert_eq!([&called["eenters"], &called["eexits"]], [5, 5]);
    assert_eq!(
        [&called["initialized"], &loading["initialized"]],
        [true, false]
    );
    let number = |value: &Value| value.as_u64().unwrap();
    let used = number(&before["epc"]["free_pages"]) - number(&during["epc"]["free_pages"]);
    assert!((1..=used).contains(&number(&called["resident_pages"])));

    let row: Vec<_> = table[1].split_whitespace().collect();
    assert_eq!(
        row[..3],
        [
            &expected["pid"].to_string(),
            "hold.app",
            &expected["mrenclave"].as_str().unwrap()[..16]
        ]
    );
    assert!(
        table[2].contains("loading") && table[4].contains("of 8192 pages (32M)"),
        "{table:#?}"
    );
}
