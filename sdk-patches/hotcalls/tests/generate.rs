//! The generator's input checks. What it generates is run by `sdk-patches/tests/hotcalls`.

use std::fs;

const TRUSTED: &str = include_str!("../../tests/kit-sdk/Calls_t.c");
const UNTRUSTED: &str = include_str!("../../tests/kit-sdk/Calls_u.c");

fn generate(list: &str, trusted: &str, untrusted: &str) -> Result<[String; 2], String> {
    let dir = tempfile::tempdir().unwrap();
    let [calls, t, u] =
        [("list", list), ("A_t.c", trusted), ("A_u.c", untrusted)].map(|(name, text)| {
            let path = dir.path().join(name);
            fs::write(&path, text).unwrap();
            path
        });
    let result = nestedsgx_hotcalls::generate(&calls, &t, &u);
    assert_eq!(
        fs::read_dir(&dir).unwrap().count(),
        if result.is_ok() { 5 } else { 3 }
    );
    result
        .map(|paths| paths.map(|path| fs::read_to_string(path).unwrap()))
        .map_err(|error| format!("{error:#}"))
}

fn assert_refused(result: Result<[String; 2], String>, cause: &str) {
    let error = result.expect_err(cause);
    assert!(error.contains(cause), "{error}");
}

#[test]
fn files_saved_on_windows_give_the_same_output() {
    let crlf = |text: &str| text.replace('\n', "\r\n");
    let list = "\u{feff}hot_next \r\n\r\n# OCALLs\r\n\thot_read # blocks\r\nhot_next";
    assert_eq!(
        generate(list, &crlf(TRUSTED), &crlf(UNTRUSTED)).unwrap(),
        generate("hot_next\nhot_read\n", TRUSTED, UNTRUSTED).unwrap()
    );
}

#[test]
fn a_carriage_return_ends_a_comment() {
    assert_eq!(
        generate("hot_next # short\rhot_read\r", TRUSTED, UNTRUSTED).unwrap(),
        generate("hot_next\nhot_read\n", TRUSTED, UNTRUSTED).unwrap()
    );
}

#[test]
fn calls_that_cannot_be_hot_are_named() {
    for (list, cause) in [
        (
            "hot_next\nnope",
            "line 2: the enclave has no ECALL or OCALL named \"nope\"",
        ),
        ("private_spoil", "private ECALL"),
        ("reenter", "nested ECALLs"),
        ("# nothing\n", "no call is listed"),
    ] {
        assert_refused(generate(list, TRUSTED, UNTRUSTED), cause);
    }
    let switchless = TRUSTED.replace("sgx_ocall(0,", "sgx_ocall_switchless(0,");
    assert_refused(
        generate("hot_twice", &switchless, UNTRUSTED),
        "transition_using_threads",
    );
}

#[test]
fn an_exception_may_be_spaced_in_any_way() {
    let spaced = generate("hot_read\tunless  fd = -3 # why", TRUSTED, UNTRUSTED).unwrap();
    let [with, without] =
        ["hot_read unless fd=-3", "hot_read"].map(|list| generate(list, TRUSTED, UNTRUSTED));
    assert_eq!(spaced, with.unwrap());
    assert_ne!(spaced, without.unwrap());
}

#[test]
fn a_bad_exception_is_explained() {
    for (list, cause) in [
        ("hot_read hot_twice", "NAME unless PARAMETER=NUMBER"),
        ("hot_read unless fd", "NAME unless PARAMETER=NUMBER"),
        ("hot_read unless retval=1", "it has [\"fd\"]"),
        ("hot_read unless fd=1) abort(", "not a decimal number"),
        ("hot_read unless fd=4294967296", "not a decimal number"),
        ("hot_next unless value=1", "is for OCALLs"),
    ] {
        assert_refused(generate(list, TRUSTED, UNTRUSTED), cause);
    }
}

#[test]
fn bridges_must_match() {
    for (old, new, cause) in [
        ("plain_next", "other", "ECALLs differ"),
        ("hot_read", "other", "OCALLs differ"),
    ] {
        assert_refused(
            generate("hot_next", TRUSTED, &UNTRUSTED.replace(old, new)),
            cause,
        );
    }
    assert_refused(
        generate("hot_next", UNTRUSTED, UNTRUSTED),
        "not a bridge from sgx_edger8r",
    );
}
