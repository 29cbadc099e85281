use super::config::SslMode::*;
use super::config::*;

#[track_caller]
fn parse(url: &str) -> Database {
    url.parse().unwrap_or_else(|error| panic!("{url}: {error}"))
}

#[test]
fn a_pasted_url_names_the_server_that_its_driver_would_reach() {
    for (url, shown) in [
        ("mariadb://me:p@[::1]/app", "mysql://me@[::1]:3306/app"),
        ("mysql2://me@db:1/app?encoding=utf8mb4&pool=5&reconnect=true", "mysql://me@db:1/app"),
        ("mysql+pymysql://me@db/app?charset=utf8mb4", "mysql://me@db:3306/app"),
        ("mysql://me:p@tcp(db:1)/app?parseTime=true", "mysql://me@db:1/app"),
        ("mysql://me@/app?unix_socket=/run/socket", "mysql://me@localhost:3306/app"),
        ("jdbc:mysql://db/app?user=me@db&password=p@&useUnicode=true", "mysql://me@db@db:3306/app"),
        ("postgresql+psycopg://me@/app?host=a:1&host=b", "postgres://me@a:1,b:5432/app"),
        ("postgres://me@a:1,[::1],c:3/app", "postgres://me@a:1,[::1]:5432,c:3/app"),
        (
            "postgres://x@y:1/z?host=a,::1&port=2,3&user=me&dbname=app",
            "postgres://me@a:2,[::1]:3/app",
        ),
        ("postgres://me@a:1/app?port=2&gssencmode=disable", "postgres://me@a:2/app"),
        ("postgres://me@db:1/app?host=/sql/a:b", "postgres://me@%2Fsql%2Fa:b:1/app"),
        ("postgres://me@%2Frun/app", "postgres://me@%2Frun:5432/app"),
    ] {
        assert_eq!(parse(url).to_string(), shown);
    }
}

#[test]
fn a_password_is_decoded_as_its_driver_would() {
    for (url, password) in [
        ("postgres://me:a+%ff@:b@db", &b"a+\xff@:b"[..]),
        ("postgres://me:old@db?password=a+b%26", b"a+b&"),
        ("jdbc:postgresql://db/?user=me&password=a+b", b"a b"),
    ] {
        assert_eq!(parse(url).password.unwrap(), password);
    }
}

#[test]
fn tls_is_no_weaker_than_the_driver_would_make_it() {
    for (scheme, query, mode) in [
        ("postgres", "sslmode=allow", Prefer),
        ("postgres", "ssl=true", Require),
        ("postgres", "sslrootcert=system", VerifyFull),
        ("postgres", "sslmode=require&sslaccept=strict", VerifyFull),
        ("postgresql+asyncpg", "ssl=verify-ca", VerifyCa),
        ("jdbc:postgresql", "ssl=true", VerifyFull),
        ("jdbc:postgresql", "ssl=true&sslmode=require", Require),
        ("jdbc:postgresql", "ssl&sslfactory=org.postgresql.ssl.NonValidatingFactory", Require),
        ("jdbc:mariadb", "useSsl=true", VerifyFull),
        ("jdbc:mysql", "useSSL=false&allowPublicKeyRetrieval=true", Disable),
        ("jdbc:mysql", "useSSL=true&verifyServerCertificate=true", VerifyCa),
        ("jdbc:mysql", "sslMode=VERIFY_IDENTITY&useSSL=false", VerifyFull),
        ("mysql", "ssl-mode=REQUIRED", Require),
        ("mysql", "ssl-ca=ca.pem", VerifyCa),
        ("mysql", "tls=true", VerifyFull),
        ("mysql", r#"ssl={"rejectUnauthorized":true}"#, VerifyFull),
    ] {
        assert_eq!(parse(&format!("{scheme}://me@db/app?{query}")).ssl_mode, mode, "{query}");
    }
    let tls = parse("mysql://me@db/app?sslaccept=strict&sslcert=/ca.pem").tls;
    assert_eq!((tls.roots, tls.certificate), (Some("/ca.pem".into()), None));
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    for (url, cause) in [
        ("postgres://me@db?hostaddr=127.0.0.1", "hostaddr"),
        ("postgres://me@db?require_auth=md5", "require_auth"),
        ("postgres://me@db?sslcrl=list", "sslcrl"),
        ("postgres://me@db?gssencmode=require", "gssencmode"),
        ("postgres://me@db?load_balance_hosts=random", "load_balance_hosts"),
        ("postgres://me@db?ssl_min_protocol_version=TLSv1.3", "ssl_min_protocol_version"),
        ("postgres://me@db?sslmode=disable&sslrootcert=system", "turns TLS off"),
        ("postgres://me@a,b,c?port=1,2", "one for each host"),
        ("postgres://me@/app", "no host"),
        ("postgres://db/app", "no user"),
        ("mysql://me@db?channel_binding=require", "channel_binding"),
        ("mysql://me@db?allowPublicKeyRetrieval=false", "allowPublicKeyRetrieval"),
        ("mysql+srv://me@db", "it must be mysql://"),
        ("jdbc:mysql:loadbalance://me@a,b", "it must be mysql://"),
    ] {
        let error = url.parse::<Database>().err().unwrap_or_default();
        assert!(error.contains(cause), "{url}: {error}");
    }
}

#[test]
fn a_password_is_never_shown_however_it_is_written() {
    for place in [
        "me:{}@db/app",
        "me@db/app?password={}",
        "me@db/app?sslpassword={}",
        "me@db/app;password={}",
        "me@db/app&PWD={}",
        "me@db;password={}",
        "db/app?user=me;password={}",
        "me@db/app?host=db?password={}",
        "(host=db,password={})/app",
    ] {
        for start in ["", "%40", "s@", "1/", "1?", "1#", "a:", "%", "a&", "a&sslmode=", "1,"] {
            let url = format!("mysql://{}", place.replace("{}", &format!("{start}secret")));
            let shown =
                url.parse::<Database>().map_or_else(|error| error, |database| database.to_string());
            assert!(!shown.contains("cret"), "{url}: {shown}");
        }
    }
}
