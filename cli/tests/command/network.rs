//! Published ports, named servers and private networks are the only ways in or out.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use crate::{assert_fails, shell, start, stdout_of, text};

const CLIENTS: usize = 200;

fn listener() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

#[test]
fn many_clients_get_in_at_once_and_only_a_named_server_is_reached_in_vm() {
    let ((private, private_port), (named, named_port)) = (listener(), listener());
    let (published, closed) = (listener().1, listener().1);
    // In the guest, 10.0.2.2 is QEMU's name for this machine's loopback, where `private` listens.
    let script = r#"exec perl -MIO::Socket::INET -e '
        sub call { IO::Socket::INET->new(PeerAddr => shift, Timeout => 2) }
        ($private, $named, $clients) = @ARGV;
        call("$_:$private") and die "got out" for "10.0.2.2", "127.0.0.1";
        defined sysread call("localhost:81"), $_, 1 and die "a closed port answers";
        $server = IO::Socket::INET->new(LocalPort => 80, Listen => 1000) or die;
        syswrite STDOUT, "ready\n";
        @held = map { scalar $server->accept } 1 .. $clients;
        for $client (@held) { print { $client } readline $client; close $client }
        print { call("localhost:$named") } "x" x 1e6' "$0" "$@""#;
    let options = [
        format!("--publish={published}:80"),
        format!("--reach=localhost:{named_port}"),
        format!("--reach=81:127.0.0.1:{closed}"),
    ];
    let mut command = shell(&options.each_ref().map(String::as_str), script);
    let arguments = [private_port, named_port, CLIENTS as u16];
    let run = start(command.args(arguments.map(|it| it.to_string())));
    assert!(TcpStream::connect(("127.0.0.2", published)).is_err());
    let server = thread::spawn(move || std::io::read_to_string(named.accept().unwrap().0));
    thread::scope(|scope| {
        for number in 0..CLIENTS {
            scope.spawn(move || {
                let mut stream = TcpStream::connect(("127.0.0.1", published)).unwrap();
                let limit = Duration::from_secs(200);
                stream.set_read_timeout(Some(limit)).unwrap();
                write!(stream, "{number}").unwrap();
                stream.shutdown(Shutdown::Write).unwrap();
                let mut reply = String::new();
                stream.read_to_string(&mut reply).unwrap();
                assert_eq!(reply, number.to_string());
            });
        }
    });
    let output = run.wait_with_output().unwrap();
    let refused = format!("cannot reach 127.0.0.1:{closed}: Connection refused");
    assert!(text(&output.stderr).contains(&refused));
    stdout_of(output);
    assert_eq!(server.join().unwrap().unwrap().len(), 1_000_000);
    private.set_nonblocking(true).unwrap();
    assert!(private.accept().is_err());
}

#[test]
fn runs_on_one_network_find_each_other_by_name_in_vm() {
    let home = tempfile::tempdir().unwrap();
    let member = |name, script| {
        let mut command = shell(&["--network", "lab", "--name", name], script);
        command.env("XDG_STATE_HOME", home.path());
        command
    };
    // The first to start learns the second's name later.
    let server = r#"perl -MIO::Socket::INET -e '
        $server = IO::Socket::INET->new(LocalPort => 80, Listen => 1) or die;
        syswrite STDOUT, "ready\n";
        $client = $server->accept;
        print scalar gethostbyaddr($client->peeraddr, AF_INET), " ", length <$client>;
        close $client'; cat"#;
    let client = r#"uname -n; perl -MIO::Socket::INET -e '
        $server = IO::Socket::INET->new("alpha:80") or die; print $server "x" x 3e6, "\n"; <$server>'"#;
    let server = start(member("alpha", server).stdin(Stdio::piped()));
    let twin = member("alpha", "true").output().unwrap();
    assert_fails(&twin, 125, "a machine named alpha is running");
    assert_eq!(
        stdout_of(member("beta", client).output().unwrap()),
        "beta\n"
    );
    assert_eq!(
        stdout_of(server.wait_with_output().unwrap()),
        "beta 3000001"
    );
}
