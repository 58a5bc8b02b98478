/* A libcurl that travels in a wheel looks for trusted certificates where the system that built it
 * keeps them. So the linker sends each new handle through here, to be pointed at this system's.
 * SSL_CERT_FILE and its like are applied afterwards, and win. */
#include <curl/curl.h>
#include <unistd.h>

static const char *const bundles[] = {
    "/etc/ssl/certs/ca-certificates.crt",                /* Debian, Ubuntu, Arch, Gentoo */
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", /* Red Hat, Fedora, Amazon Linux */
    "/etc/pki/tls/certs/ca-bundle.crt",                  /* their older name */
    "/etc/ssl/ca-bundle.pem",                            /* SUSE */
    "/etc/ssl/cert.pem",                                 /* OpenSSL's own default */
    NULL,                                                /* only the folder /etc/ssl/certs */
};

CURL *plain_handle(void) __asm__("__real_curl_easy_init");
CURL *trusting_handle(void) __asm__("__wrap_curl_easy_init");

CURL *trusting_handle(void)
{
    const char *const *bundle = bundles;
    while (*bundle && access(*bundle, R_OK) != 0)
        bundle++;
    CURL *curl = plain_handle();
    if (curl) {
        curl_easy_setopt(curl, CURLOPT_CAINFO, *bundle);
        curl_easy_setopt(curl, CURLOPT_PROXY_CAINFO, *bundle);
    }
    return curl;
}
