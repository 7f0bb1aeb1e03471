//! The token, its PINs, and who may connect.

use std::io::Read;
use std::net::TcpStream;

use nestedsgx_keyd::protocol::{Request, Status};

use crate::assert_refused;
use crate::rig::{INIT, PIN, Rig, SO_PIN, TOKEN};

#[test]
fn set_up_names_what_is_wrong_and_never_replaces_a_key_or_a_log() {
    let mut rig = Rig::blank();
    let init = format!("{INIT} {TOKEN} --so-pin-file so-pin");
    assert_refused(
        rig.run(&init.replace("./token.so", "./pin")),
        "cannot start the PKCS#11 module",
    );
    assert_refused(rig.run(&format!("{INIT} {TOKEN}")), "no token \"keys\"");
    assert_refused(
        rig.run(&init.replace("file pin", &format!("file {PIN}"))),
        "--pin-file",
    );
    assert_refused(
        rig.run(&init.replace("-o keyd.pub", "-o owner.pem")),
        "is an input",
    );
    assert_refused(rig.start(), "cannot open the log");
    rig.run(&init).unwrap();
    let before = (rig.read("keyd.pub"), rig.read("log"));
    assert_refused(rig.run(&init), "set up already");
    assert_refused(
        rig.run(&init.replace("--log log", "--log other")),
        "has a log already",
    );
    assert_eq!((rig.read("keyd.pub"), rig.read("log")), before);

    rig.write("pin", SO_PIN);
    assert_refused(rig.start(), "the PIN is wrong");
    rig.write("pin", format!("{PIN}\n{PIN}\n"));
    assert_refused(rig.start(), "one line");
    rig.write("pin", format!("\u{feff}{PIN}\r\n\r\n"));
    rig.start().unwrap();
    assert_refused(
        rig.enrol("a", &crate::machine::Machine::new()),
        "has no policy",
    );
    let said = rig.read("log") + &rig.read("log.stderr");
    assert!(said.contains("REFUSED") && !said.contains(PIN) && !said.contains(SO_PIN));
}

/// OpenSC's tool is the witness.
#[test]
fn the_keys_were_made_in_the_token_and_cannot_leave_it() {
    let (rig, []) = Rig::with_machines();
    let listing = rig.pkcs11_tool(&["--list-objects"]);
    let guarded = listing.matches("sensitive, always sensitive, never extractable, local");
    assert_eq!(guarded.count(), 2, "{listing}");
    assert_eq!(listing.matches("Data object").count(), 1, "{listing}");
}

#[test]
fn unknown_certificates_get_no_record_and_keep_no_client_out() {
    let (rig, [a, b]) = Rig::with_machines();
    let before = rig.read("log");
    let other = Rig::blank();
    rig.write("foreign.crt", other.read("agent.crt"));
    rig.write("foreign.key", other.read("agent.key"));
    // The service's own certificate is no client's, here or at an agent.
    for name in ["foreign", "keyd"] {
        let answer = rig.client_as(name).ask::<Status>(&Request::Status);
        assert_refused(answer.map_err(|error| error.to_string()), "cannot reach");
    }
    assert_eq!(rig.read("log"), before);

    let connect = |_| TcpStream::connect(&rig.address).unwrap();
    let mut idle: Vec<_> = (0..300).map(connect).collect();
    assert_eq!(idle[171].read(&mut [0]).unwrap(), 0);
    let pair = a.sends_to(&b).map(|session| session.evidence);
    assert_eq!(
        rig.client().share(pair.into(), None).unwrap().grants.len(),
        2
    );
}
