/* Makes a PEM certificate from standard input a trusted root of the test's own Wine prefix. */

#include <stdio.h>
#include <windows.h>

#include <wincrypt.h>

int main(void) {
    char pem[8192];
    BYTE der[8192];
    DWORD pem_size = (DWORD)fread(pem, 1, sizeof pem, stdin), size = sizeof der;
    return !(CryptStringToBinaryA(pem, pem_size, CRYPT_STRING_BASE64HEADER, der, &size, NULL, NULL) &&
             CertAddEncodedCertificateToSystemStoreA("Root", der, size));
}
